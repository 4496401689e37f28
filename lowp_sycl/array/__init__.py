"""The kinds of array that users have, Array, and the element-wise functions that they call."""
