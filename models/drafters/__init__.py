"""Drafters for speculative decoding."""

from models.drafters.interface import Drafter, Drafts, Proposal, Round, Seen

__all__ = ["Drafter", "Drafts", "Proposal", "Round", "Seen"]
