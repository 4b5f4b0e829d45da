"""Text to a frozen plan, or every problem with its position."""
