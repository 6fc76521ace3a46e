"""Engines carry bytes between the coordinator and the sites."""
