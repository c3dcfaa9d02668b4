"""The web page. Nothing outside this package knows Gradio."""
