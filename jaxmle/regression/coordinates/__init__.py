"""Between the coordinates that a solver moves and the parameters that a user names, holds or restricts."""
