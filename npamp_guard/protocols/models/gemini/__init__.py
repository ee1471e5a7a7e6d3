"""Gemini's `generateContent` and `streamGenerateContent`, also on Vertex."""
