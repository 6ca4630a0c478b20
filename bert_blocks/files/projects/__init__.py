"""The projects of tools that build assistants, a file for each tool."""
