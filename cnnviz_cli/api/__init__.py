"""The Python interface. Its public names are those of `cnnviz_cli` itself."""
