"""The sentences, pictures and page of an audit."""
