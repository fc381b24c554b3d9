"""Tables and matrices as rows of features. NumPy on the host."""
