"""Chats: from messages to a prompt, and from a reply to its reasoning and its answer."""
