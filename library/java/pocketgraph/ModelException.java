package pocketgraph;

/** What the library refuses. The message is one line that says what is wrong, where, and what to do. */
public final class ModelException extends RuntimeException {
    private static final long serialVersionUID = 1;

    /** As {@code pg_status} in pocketgraph.h, and in its order. */
    public enum Status { BAD_ARGUMENT, CANNOT_READ, BAD_FILE, UNSUPPORTED, OUT_OF_MEMORY, OVER_LIMIT, BAD_DATA }

    private final Status status;

    ModelException(Status status, String message) {
        super(message);
        this.status = status;
    }

    public Status getStatus() {
        return status;
    }
}
