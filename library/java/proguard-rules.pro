# native.c finds the methods of this class by their names and types.
-keep,includedescriptorclasses class pocketgraph.Native { *; }

# Nothing reads this field, but it keeps a model's buffer from the garbage collector.
-keepclassmembers class pocketgraph.Model { java.nio.ByteBuffer memory; }
