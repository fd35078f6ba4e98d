"""What follows a fit: profiles, sandwiches, the delta method and the bootstrap. Arrays in, arrays out."""
