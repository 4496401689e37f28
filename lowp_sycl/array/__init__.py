"""Array, the adapter between users' arrays and Operands, and the functions that users call."""
