"""Whisper: its tokens, transcribing with it, and scoring transcripts."""
