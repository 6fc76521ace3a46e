"""Tables, images and arrays, read into one schema at every site."""
