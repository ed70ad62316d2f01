"""`headrace bench`: the load, the meters, and what is made of their readings."""
