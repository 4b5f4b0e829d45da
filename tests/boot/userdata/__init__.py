"""Userdata after the shapes that people really write, under real cloud-init."""
