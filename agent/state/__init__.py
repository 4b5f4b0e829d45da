"""The record of each run, its store and its public view."""
