"""The policy's keys, and what they let one person book."""
