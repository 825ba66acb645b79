package pocketgraph;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.locks.ReadWriteLock;
import java.util.concurrent.locks.ReentrantReadWriteLock;
import java.util.function.IntFunction;
import java.util.function.LongFunction;
import java.util.stream.Collectors;

/** An open .pocket file. Any number of threads may use it at once. Its memory is freed only by {@link #close}. */
public final class Model implements AutoCloseable {
    /** As {@code pg_model_options} in pocketgraph.h. Zero means the default. */
    public static final class Options {
        public boolean skipChecksum;
        public long maxTensorBytes;
        public long maxLoopTrips;

        public Options() {}
    }

    /** Calls hold it to read, and {@link #close} to write. */
    private final ReadWriteLock lock = new ReentrantReadWriteLock();
    private long handle;

    /** What the library reads in place, if anything. Holding it here keeps it from the garbage collector. */
    private final ByteBuffer memory;

    private final List<Entry> entries;
    private final List<String> labels;
    private final List<String> attachmentNames;
    private final String plannedFor;

    private Model(long handle, ByteBuffer memory) {
        this.handle = handle;
        this.memory = memory;
        try {
            entries = listOf(index -> readEntry(handle, index));
            labels = Native.decode(Native.labels(handle));
            attachmentNames = listOf(index -> Native.decode(Native.attachmentName(handle, index)));
            plannedFor = Native.decode(Native.plannedFor(handle));
        } catch (RuntimeException | Error error) {
            Native.closeModel(handle);
            throw error;
        }
    }

    public static Model open(String path) {
        return open(path, new Options());
    }

    public static Model open(String path, Options options) {
        byte[] name = Native.encode(path);
        long handle = Native.openPath(name, options.skipChecksum, options.maxTensorBytes, options.maxLoopTrips);
        return new Model(handle, null);
    }

    /** A part of an open file, such as an uncompressed Android asset. The descriptor may be closed at once. */
    public static Model open(int descriptor, long offset, long length) {
        return open(descriptor, offset, length, new Options());
    }

    public static Model open(int descriptor, long offset, long length, Options options) {
        long handle = Native.openDescriptor(
                descriptor, offset, length, options.skipChecksum, options.maxTensorBytes, options.maxLoopTrips);
        return new Model(handle, null);
    }

    /** A direct buffer, from its position to its limit. It is not copied, and must not change while it is in use. */
    public static Model open(ByteBuffer buffer) {
        return open(buffer, new Options());
    }

    public static Model open(ByteBuffer buffer, Options options) {
        ByteBuffer memory = Tensor.view(buffer, buffer.remaining());
        long handle = Native.openMemory(memory, options.skipChecksum, options.maxTensorBytes, options.maxLoopTrips);
        return new Model(handle, memory);
    }

    /** The first is the default. */
    public List<Entry> getEntries() {
        return entries;
    }

    public Entry getEntry(String name) {
        for (Entry entry : entries) {
            if (entry.getName().equals(name)) return entry;
        }
        String known = entries.stream().map(Entry::getName).collect(Collectors.joining(", "));
        throw new IllegalArgumentException("the model has no entry point \"" + name + "\"; choose from " + known);
    }

    /** Of the default entry. */
    public List<TensorInfo> getInputs() {
        return entries.get(0).getInputs();
    }

    /** Of the default entry. */
    public List<TensorInfo> getOutputs() {
        return entries.get(0).getOutputs();
    }

    /** Class names, in the order of the first output's last axis. */
    public List<String> getLabels() {
        return labels;
    }

    /** Such as "gpu, npu", or "". This library runs those nodes on the CPU as well. */
    public String getPlannedFor() {
        return plannedFor;
    }

    public List<String> getAttachmentNames() {
        return attachmentNames;
    }

    /** A copy of a file that travels with the model, such as a vocabulary. */
    public byte[] readAttachment(String name) {
        int index = attachmentNames.indexOf(name);
        if (index < 0) {
            throw new IllegalArgumentException("the model has no attachment \"" + name + "\", only " + attachmentNames);
        }
        return whileOpen(model -> Native.attachment(model, index));
    }

    /** Scales, crops and normalizes a picture for the first input, as the file states. */
    public Tensor preprocess(Picture picture) {
        return preprocess(picture, entries.get(0).getName(), 0);
    }

    public Tensor preprocess(Picture picture, String entry, int input) {
        int index = getEntry(entry).index;
        Tensor tensor = Tensor.allocate(preprocess(picture, index, input, null));
        preprocess(picture, index, input, tensor.buffer);
        return tensor;
    }

    /** The sessions of a model share its packed weights, and stay usable after it is closed. */
    public Session openSession() {
        return openSession(new Session.Options());
    }

    public Session openSession(Session.Options options) {
        byte[] kernelSet = options.kernelSet == null ? null : Native.encode(options.kernelSet);
        long session = whileOpen(
                model -> Native.openSession(model, options.threads, options.preferMemory, kernelSet, options.seed));
        return new Session(this, session);
    }

    /** For a language model. It has a session of its own. */
    public TextGenerator openTextGenerator(TextGenerator.Options options) {
        byte[] system = options.system == null ? null : Native.encode(options.system);
        return new TextGenerator(whileOpen(model -> Native.openGenerator(
                model, options.threads, options.temperature, options.topK, options.topP, options.seed, system)));
    }

    /** It waits for calls on other threads to end. Closing twice does no harm. */
    @Override
    public void close() {
        lock.writeLock().lock();
        try {
            Native.closeModel(handle);
            handle = 0;
        } finally {
            lock.writeLock().unlock();
        }
    }

    private <T> T whileOpen(LongFunction<T> call) {
        lock.readLock().lock();
        try {
            if (handle == 0) throw new IllegalStateException("the model is closed");
            return call.apply(handle);
        } finally {
            lock.readLock().unlock();
        }
    }

    private long[] preprocess(Picture picture, int entry, int input, ByteBuffer buffer) {
        return whileOpen(model -> Native.preprocess(model, entry, input, picture.pixels, picture.width, picture.height,
                picture.pixelBytes, picture.rowBytes, buffer));
    }

    private static Entry readEntry(long model, int entry) {
        String name = Native.decode(Native.entryName(model, entry));
        if (name == null) return null;
        List<TensorInfo> inputs = listOf(index -> Native.tensorInfo(model, entry, false, index));
        List<TensorInfo> outputs = listOf(index -> Native.tensorInfo(model, entry, true, index));
        return new Entry(entry, Native.hasSizesFromData(model, entry), name, inputs, outputs);
    }

    /** The items up to the first null. */
    private static <T> List<T> listOf(IntFunction<T> itemAt) {
        List<T> items = new ArrayList<>();
        for (T item = itemAt.apply(0); item != null; item = itemAt.apply(items.size())) items.add(item);
        return Collections.unmodifiableList(items);
    }
}
