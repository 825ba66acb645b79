package pocketgraph;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CancellationException;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.BooleanSupplier;

/**
 * What running a model needs: working memory, threads and the model's state. They are freed only by {@link #close}.
 *
 * <p>Calls from several threads take turns. A run stops between two layers, with {@link CancellationException}, when
 * its thread is interrupted or another calls {@link #cancel} or {@link #close}. A run that stops or fails leaves the
 * model's state as it was.
 */
public final class Session implements AutoCloseable {
    /** As {@code pg_session_options} in pocketgraph.h. */
    public static final class Options {
        /** On a phone, give the number of big cores. */
        public int threads = 1;
        /** Leaves out Winograd's algorithm, whose weights take more memory. */
        public boolean preferMemory;
        /** Such as "neon", or null for the fastest that the processor can run. */
        public String kernelSet;
        /** Makes the model's random ops repeat, unless it is negative. */
        public long seed = -1;

        public Options() {}
    }

    private final Model model;
    private final Object lock = new Object();
    private long handle;

    /** A run stops once this differs from what it was when the run was called. */
    private final AtomicLong cancellations = new AtomicLong();
    private volatile boolean closing;

    Session(Model model, long handle) {
        this.model = model;
        this.handle = handle;
    }

    /** Runs the default entry, and gives new tensors in the order of its outputs. */
    public List<Tensor> run(Tensor... inputs) {
        return run(defaultEntry(), inputs);
    }

    public List<Tensor> run(String entry, Tensor... inputs) {
        BooleanSupplier shouldStop = newStopCondition();
        List<Tensor> outputs = model.getEntry(entry).hasSizesFromData ? new ArrayList<>() : prepare(entry, inputs);
        execute(model.getEntry(entry), inputs, outputs, shouldStop);
        return outputs;
    }

    /** Gets ready for inputs of these types and shapes, and gives tensors of zeros that suit {@link #runInto}. */
    public List<Tensor> prepare(Tensor... inputs) {
        return prepare(defaultEntry(), inputs);
    }

    public List<Tensor> prepare(String entry, Tensor... inputs) {
        List<Tensor> outputs = new ArrayList<>();
        for (long[] layout : outputLayouts(model.getEntry(entry), inputs)) outputs.add(Tensor.allocate(layout));
        return outputs;
    }

    /** Runs the default entry into the caller's tensors, so that a loop over frames allocates no buffers. */
    public void runInto(List<Tensor> outputs, Tensor... inputs) {
        runInto(outputs, defaultEntry(), inputs);
    }

    public void runInto(List<Tensor> outputs, String entry, Tensor... inputs) {
        BooleanSupplier shouldStop = newStopCondition();
        Entry chosen = model.getEntry(entry);
        checkOutputs(chosen, outputs, outputLayouts(chosen, inputs));
        execute(chosen, inputs, outputs, shouldStop);
    }

    /** Stops every run that has been called and has not ended. Later ones are not affected. It does not wait. */
    public void cancel() {
        cancellations.incrementAndGet();
    }

    /** Puts the state that persists between runs back to what it starts from. */
    public void reset() {
        synchronized (lock) {
            Native.reset(openHandle());
        }
    }

    /** The name of the kernels that it runs. */
    public String getKernelSet() {
        synchronized (lock) {
            return Native.decode(Native.kernelSet(openHandle()));
        }
    }

    /** It stops a run on another thread, and waits for it. Closing twice does no harm. */
    @Override
    public void close() {
        closing = true;
        synchronized (lock) {
            if (handle != 0) Native.closeSession(handle);
            handle = 0;
        }
    }

    private String defaultEntry() {
        return model.getEntries().get(0).getName();
    }

    private long openHandle() {
        if (handle == 0) throw new IllegalStateException("the session is closed");
        return handle;
    }

    private BooleanSupplier newStopCondition() {
        long before = cancellations.get();
        return () -> closing || cancellations.get() != before || Thread.currentThread().isInterrupted();
    }

    private long[][] outputLayouts(Entry entry, Tensor[] inputs) {
        if (entry.hasSizesFromData) {
            throw new IllegalArgumentException("the sizes of this model's outputs depend on the data; call run");
        }
        synchronized (lock) {
            return Native.prepare(openHandle(), entry.index, layoutsOf(inputs), entry.getOutputs().size());
        }
    }

    private void execute(Entry entry, Tensor[] inputs, List<Tensor> outputs, BooleanSupplier shouldStop) {
        ByteBuffer[] buffers = new ByteBuffer[inputs.length + entry.getOutputs().size()];
        for (int i = 0; i < inputs.length; i++) buffers[i] = inputs[i].buffer;
        for (int i = 0; i < outputs.size(); i++) buffers[inputs.length + i] = outputs.get(i).buffer;
        synchronized (lock) {
            long session = openHandle();
            if (shouldStop.getAsBoolean()) throw new CancellationException("the run was cancelled");
            Native.run(session, entry.index, layoutsOf(inputs), buffers, outputs, shouldStop);
        }
    }

    private static long[][] layoutsOf(Tensor[] tensors) {
        long[][] layouts = new long[tensors.length][];
        Arrays.setAll(layouts, i -> tensors[i].layout);
        return layouts;
    }

    private static void checkOutputs(Entry entry, List<Tensor> outputs, long[][] layouts) {
        if (outputs.size() != layouts.length) {
            throw new IllegalArgumentException("there are " + layouts.length + " output(s), not " + outputs.size());
        }
        for (int i = 0; i < layouts.length; i++) {
            Tensor output = outputs.get(i);
            if (output.buffer.isReadOnly() || !Arrays.equals(output.layout, layouts[i])) {
                throw new IllegalArgumentException("output \"" + entry.getOutputs().get(i).getName()
                        + "\" needs a writable " + Tensor.describe(layouts[i]) + "; take the outputs from prepare");
            }
        }
    }
}
