package pocketgraph;

/** The type of a tensor's elements. */
public enum DataType {
    FLOAT32(0, 4),
    FLOAT16(1, 2),
    FLOAT64(2, 8),
    INT8(4, 1),
    INT16(5, 2),
    INT32(6, 4),
    INT64(7, 8),
    UINT8(8, 1),
    UINT16(9, 2),
    UINT32(10, 4),
    UINT64(11, 8),
    /** One byte, 0 or 1. */
    BOOL(12, 1);

    /** Its {@code pg_type}. */
    final int code;

    private final int bytes;

    DataType(int code, int bytes) {
        this.code = code;
        this.bytes = bytes;
    }

    /** The size of one element. */
    public int getBytes() {
        return bytes;
    }

    static DataType of(long code) {
        for (DataType type : values()) {
            if (type.code == code) return type;
        }
        throw new IllegalStateException("libpocketgraph_jni is newer than these classes: it has a type " + code);
    }
}
