"""The host: queues that send what they are told, and a controller that follows the rules."""
