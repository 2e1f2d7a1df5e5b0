"""Watches and holds a running job over gRPC."""
