"""Every private name of another library that we import, and every patch. Look here first when a release breaks
something, and then in `lift`, whose readers know how Dask lays out its layers."""
