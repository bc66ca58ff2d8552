"""Episodes and the operator actions on them."""
