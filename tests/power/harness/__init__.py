"""A QEMU guest, for what needs a kernel of its own: power cuts, disks, memory limits and the clock."""
