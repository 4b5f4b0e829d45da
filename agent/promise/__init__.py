"""The decisions that the promise rests on. Pure: no I/O, no clock and no threads."""
