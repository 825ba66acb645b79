package pocketgraph;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;

/** A type, a shape, and row-major elements in a direct buffer. The garbage collector frees it. */
public final class Tensor {
    private static final int MAX_RANK = 12;

    /** As {@link Native} takes them. */
    final long[] layout;
    final ByteBuffer buffer;

    private Tensor(long[] layout, ByteBuffer buffer) {
        this.layout = layout;
        this.buffer = buffer;
    }

    /** Filled with zeros. */
    public static Tensor allocate(DataType type, long... shape) {
        return allocate(layoutOf(type, shape));
    }

    static Tensor allocate(long[] layout) {
        return new Tensor(layout, ByteBuffer.allocateDirect(byteCount(layout)));
    }

    /** Uses a direct buffer from its position on, without a copy. */
    public static Tensor wrap(ByteBuffer buffer, DataType type, long... shape) {
        if (type.getBytes() > 1 && buffer.order() != ByteOrder.nativeOrder()) {
            throw new IllegalArgumentException("call order(ByteOrder.nativeOrder()) on the buffer before you fill it");
        }
        long[] layout = layoutOf(type, shape);
        return new Tensor(layout, view(buffer, byteCount(layout)));
    }

    /** A copy, as FLOAT32. */
    public static Tensor of(float[] elements, long... shape) {
        Tensor tensor = allocateFor(elements.length, DataType.FLOAT32, shape);
        tensor.getBuffer().asFloatBuffer().put(elements);
        return tensor;
    }

    /** A copy, as INT32. */
    public static Tensor of(int[] elements, long... shape) {
        Tensor tensor = allocateFor(elements.length, DataType.INT32, shape);
        tensor.getBuffer().asIntBuffer().put(elements);
        return tensor;
    }

    /** A copy, as INT64. */
    public static Tensor of(long[] elements, long... shape) {
        Tensor tensor = allocateFor(elements.length, DataType.INT64, shape);
        tensor.getBuffer().asLongBuffer().put(elements);
        return tensor;
    }

    public DataType getType() {
        return DataType.of(layout[0]);
    }

    public long[] getShape() {
        return Arrays.copyOfRange(layout, 1, layout.length);
    }

    /** A new view of the elements, at position 0 and in the processor's byte order. */
    public ByteBuffer getBuffer() {
        return buffer.duplicate().order(ByteOrder.nativeOrder());
    }

    /** A copy of a FLOAT32 tensor. */
    public float[] toFloatArray() {
        float[] elements = new float[elementCount(DataType.FLOAT32)];
        getBuffer().asFloatBuffer().get(elements);
        return elements;
    }

    /** A copy of an INT32 tensor. */
    public int[] toIntArray() {
        int[] elements = new int[elementCount(DataType.INT32)];
        getBuffer().asIntBuffer().get(elements);
        return elements;
    }

    /** A copy of an INT64 tensor. */
    public long[] toLongArray() {
        long[] elements = new long[elementCount(DataType.INT64)];
        getBuffer().asLongBuffer().get(elements);
        return elements;
    }

    @Override
    public String toString() {
        return describe(layout);
    }

    static String describe(long[] layout) {
        return DataType.of(layout[0]) + Arrays.toString(Arrays.copyOfRange(layout, 1, layout.length));
    }

    /** Native code sees a buffer's address and capacity, so it is given one that holds just what is meant. */
    static ByteBuffer view(ByteBuffer buffer, long bytes) {
        if (!buffer.isDirect()) throw new IllegalArgumentException("make the buffer with ByteBuffer.allocateDirect");
        if (buffer.remaining() < bytes) {
            throw new IllegalArgumentException(bytes + " bytes are needed, but the buffer has " + buffer.remaining()
                    + " after its position; rewind it, or give a larger one");
        }
        ByteBuffer whole = buffer.slice();
        ((Buffer) whole).limit((int) bytes); // Older Android has this method on Buffer only.
        return whole.slice();
    }

    private static long[] layoutOf(DataType type, long[] shape) {
        if (shape.length > MAX_RANK) throw new IllegalArgumentException("a tensor has at most " + MAX_RANK + " axes");
        long[] layout = new long[1 + shape.length];
        layout[0] = type.code;
        System.arraycopy(shape, 0, layout, 1, shape.length);
        return layout;
    }

    private static int byteCount(long[] layout) {
        double bytes = DataType.of(layout[0]).getBytes(); // It cannot overflow, and is exact as far as an int goes.
        for (int i = 1; i < layout.length; i++) {
            if (layout[i] < 0) throw new IllegalArgumentException(describe(layout) + " has a free size; choose one");
            bytes *= layout[i];
        }
        if (bytes > Integer.MAX_VALUE) {
            throw new IllegalArgumentException(describe(layout) + " takes over 2 GiB, which no Java buffer holds");
        }
        return (int) bytes;
    }

    private static Tensor allocateFor(int count, DataType type, long[] shape) {
        long[] layout = layoutOf(type, shape);
        if (byteCount(layout) != (long) count * type.getBytes()) {
            throw new IllegalArgumentException(count + " elements are not what " + describe(layout) + " holds");
        }
        return allocate(layout);
    }

    private int elementCount(DataType wanted) {
        if (getType() != wanted) {
            throw new IllegalStateException("the tensor is " + getType() + ", not " + wanted + "; read getBuffer()");
        }
        return buffer.capacity() / wanted.getBytes();
    }
}
