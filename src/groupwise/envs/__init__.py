"""Multi-turn episodes, and the tools and environments that reply to the policy's turns."""
