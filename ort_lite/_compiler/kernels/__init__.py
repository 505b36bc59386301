"""What a kernel works with: tensors, shapes, threads, memory, and its entry point."""
