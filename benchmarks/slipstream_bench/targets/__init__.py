"""What a benchmark runs against: our servers and engines, other commits, peers and mocks."""
