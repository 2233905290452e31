"""Fitted prediction models: what they read, how they predict, and how they are stored."""
