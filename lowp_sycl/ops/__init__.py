"""Work on Operands: planned calls, element-wise ops, casts, fusion, copies and staging."""
