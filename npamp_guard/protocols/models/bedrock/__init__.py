"""Bedrock's Converse and ConverseStream."""
