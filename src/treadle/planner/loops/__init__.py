"""The policies that place the ops of each loop."""
