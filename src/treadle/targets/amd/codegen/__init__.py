"""From a scheduled kernel to LLVM IR, and through LLVM to AMDGCN."""
