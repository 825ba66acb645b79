package pocketgraph;

import java.util.concurrent.CancellationException;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.BooleanSupplier;

/**
 * Text from a language model: call {@link #chat} or {@link #complete}, then {@link #next} until it gives null.
 *
 * <p>Calls from several threads take turns, and stop with {@link CancellationException} as those of a {@link Session}
 * do. A full context is a {@link ModelException} with the status {@code OVER_LIMIT}.
 */
public final class TextGenerator implements AutoCloseable {
    /** As {@code pg_generator_options} in pocketgraph.h. */
    public static final class Options {
        /** On a phone, give the number of big cores. */
        public int threads = 1;
        /** 0 always takes the likeliest token. */
        public float temperature;
        /** 0 keeps every token, as with {@link #topP}. */
        public int topK;
        public float topP;
        public long seed;
        /** The system message of every chat, or null for the model's own. */
        public String system;

        public Options() {}
    }

    private final Object lock = new Object();
    private long handle;
    private final AtomicLong cancellations = new AtomicLong();
    private volatile boolean closing;

    TextGenerator(long handle) {
        this.handle = handle;
    }

    /** Adds a turn of the user's to the chat, and starts the answer. */
    public void chat(String message) {
        prompt(message, true);
    }

    /** Forgets all before, and starts on what follows the prompt, with no chat template. */
    public void complete(String prompt) {
        prompt(prompt, false);
    }

    /** The whole characters of one more token, which may be none. Null once the model has ended its text. */
    public String next() {
        BooleanSupplier shouldStop = newStopCondition();
        synchronized (lock) {
            return Native.decode(Native.nextPiece(openHandle(), shouldStop));
        }
    }

    /** Forgets the chat. */
    public void reset() {
        synchronized (lock) {
            Native.resetGenerator(openHandle());
        }
    }

    /** Stops every call that has begun and has not ended. It does not wait. */
    public void cancel() {
        cancellations.incrementAndGet();
    }

    /** It stops a call on another thread, and waits for it. Closing twice does no harm. */
    @Override
    public void close() {
        closing = true;
        synchronized (lock) {
            if (handle != 0) Native.closeGenerator(handle);
            handle = 0;
        }
    }

    private void prompt(String text, boolean isTurn) {
        BooleanSupplier shouldStop = newStopCondition();
        synchronized (lock) {
            Native.prompt(openHandle(), Native.encode(text), isTurn, shouldStop);
        }
    }

    private long openHandle() {
        if (handle == 0) throw new IllegalStateException("the generator is closed");
        return handle;
    }

    private BooleanSupplier newStopCondition() {
        long before = cancellations.get();
        return () -> closing || cancellations.get() != before || Thread.currentThread().isInterrupted();
    }
}
