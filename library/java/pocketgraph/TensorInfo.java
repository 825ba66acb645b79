package pocketgraph;

import java.util.List;

/** An input or output, as the model declares it. */
public final class TensorInfo {
    private final String name;
    private final DataType type;
    private final long[] shape;
    private final List<String> sizeNames;
    private final long[] least;
    private final long[] most;
    private final float scale;
    private final int zeroPoint;

    TensorInfo(String name, DataType type, long[] shape, List<String> sizeNames, long[] least, long[] most, float scale,
            int zeroPoint) {
        this.name = name;
        this.type = type;
        this.shape = shape;
        this.sizeNames = sizeNames;
        this.least = least;
        this.most = most;
        this.scale = scale;
        this.zeroPoint = zeroPoint;
    }

    public String getName() {
        return name;
    }

    public DataType getType() {
        return type;
    }

    /** A free size is -1. */
    public long[] getShape() {
        return shape.clone();
    }

    /** For each axis, the name or formula of a free size, or null. */
    public List<String> getSizeNames() {
        return sizeNames;
    }

    /** The lower bound of each size. */
    public long[] getLeast() {
        return least.clone();
    }

    /** The upper bound of each size. */
    public long[] getMost() {
        return most.clone();
    }

    /** 0 unless it is quantized. Then an element q stands for (q - zeroPoint) * scale. */
    public float getScale() {
        return scale;
    }

    public int getZeroPoint() {
        return zeroPoint;
    }
}
