"""What the tests stand on: a hub, a scratch machine, and stand-ins for the services."""
