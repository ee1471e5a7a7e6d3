"""The addons. The only package that imports mitmproxy."""
