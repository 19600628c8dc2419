"""What answers the policy's turns: tools and environments."""
