"""The op table, element-wise calls, casts and fusion. They work on Operands."""
