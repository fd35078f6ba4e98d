"""What the user supplies: parameters, data and a traced function."""
