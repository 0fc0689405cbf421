"""Reinforcement learning: GRPO on the islands, and rollout workers that follow by patches."""
