"""What a thief might do to a copy to lose its marks."""
