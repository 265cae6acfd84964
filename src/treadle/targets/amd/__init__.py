"""AMD's CDNA chips: thread IR, put in order, to LLVM IR, to AMDGCN, to a code object."""
