"""What an op is, without data: sizes, argument checks, fake implementations and sharding rules. Private."""
