"""Pictures of what a filter or a class looks for, and photos that bear them out."""
