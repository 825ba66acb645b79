package pocketgraph;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.CancellationException;
import java.util.function.BooleanSupplier;

/**
 * All that native.c defines or calls.
 *
 * <p>Text crosses as bytes, because JNI's own strings are not real UTF-8. A tensor crosses as a direct buffer and a
 * layout, which is its type followed by its shape. A method that takes an index gives null past the end.
 */
final class Native {
    private static final int CANCELLED = 8;

    static {
        System.loadLibrary("pocketgraph_jni");
    }

    private Native() {}

    static native long openPath(byte[] path, boolean skipChecksum, long maxTensorBytes, long maxLoopTrips);

    static native long openDescriptor(
            int descriptor, long offset, long length, boolean skipChecksum, long maxTensorBytes, long maxLoopTrips);

    static native long openMemory(ByteBuffer memory, boolean skipChecksum, long maxTensorBytes, long maxLoopTrips);

    static native void closeModel(long model);

    static native byte[] plannedFor(long model);

    static native byte[][] labels(long model);

    static native byte[] entryName(long model, int entry);

    static native boolean hasSizesFromData(long model, int entry);

    static native TensorInfo tensorInfo(long model, int entry, boolean isOutput, int index);

    static native byte[] attachmentName(long model, int index);

    static native byte[] attachment(long model, int index);

    /** Gives the input's layout, and fills {@code buffer} unless that is null. */
    static native long[] preprocess(long model, int entry, int input, ByteBuffer pixels, int width, int height,
            int pixelBytes, int rowBytes, ByteBuffer buffer);

    static native long openSession(long model, int threads, boolean preferMemory, byte[] kernelSet, long seed);

    static native void closeSession(long session);

    static native byte[] kernelSet(long session);

    /** Gives the outputs' layouts. */
    static native long[][] prepare(long session, int entry, long[][] inputLayouts, int outputCount);

    /** The buffers are the inputs' and then the outputs'. Outputs whose buffers are null are added to {@code made}. */
    static native void run(long session, int entry, long[][] inputLayouts, ByteBuffer[] buffers, List<Tensor> made,
            BooleanSupplier shouldStop);

    static native void reset(long session);

    static native long openGenerator(
            long model, int threads, float temperature, int topK, float topP, long seed, byte[] system);

    static native void closeGenerator(long generator);

    static native void prompt(long generator, byte[] text, boolean isTurn, BooleanSupplier shouldStop);

    static native byte[] nextPiece(long generator, BooleanSupplier shouldStop);

    static native void resetGenerator(long generator);

    /** Called by native.c. */
    static void fail(int status, byte[] message) {
        if (status == CANCELLED) throw new CancellationException(decode(message));
        throw new ModelException(ModelException.Status.values()[status - 1], decode(message));
    }

    /** Called by native.c. */
    static TensorInfo newTensorInfo(byte[] name, int type, long[] shape, byte[][] sizeNames, long[] least, long[] most,
            float scale, int zeroPoint) {
        return new TensorInfo(decode(name), DataType.of(type), shape, decode(sizeNames), least, most, scale, zeroPoint);
    }

    /** Called by native.c. */
    static ByteBuffer addOutput(List<Tensor> made, long[] layout) {
        Tensor tensor = Tensor.allocate(layout);
        made.add(tensor);
        return tensor.buffer;
    }

    static byte[] encode(String text) {
        if (text.indexOf('\0') >= 0) throw new IllegalArgumentException("a text cannot hold the character NUL");
        return (text + '\0').getBytes(StandardCharsets.UTF_8);
    }

    static String decode(byte[] text) {
        return text == null ? null : new String(text, StandardCharsets.UTF_8);
    }

    static List<String> decode(byte[][] texts) {
        List<String> decoded = new ArrayList<>();
        for (byte[] text : texts) decoded.add(decode(text));
        return Collections.unmodifiableList(decoded);
    }
}
