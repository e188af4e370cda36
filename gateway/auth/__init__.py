"""Who is calling, and whether their request may go on to a route."""
