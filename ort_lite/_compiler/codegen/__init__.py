"""From scheduled loops to LLVM, on the vector layer."""
