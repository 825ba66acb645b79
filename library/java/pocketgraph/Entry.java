package pocketgraph;

import java.util.List;

/** A function of a model. */
public final class Entry {
    final int index;
    final boolean hasSizesFromData;
    private final String name;
    private final List<TensorInfo> inputs;
    private final List<TensorInfo> outputs;

    Entry(int index, boolean hasSizesFromData, String name, List<TensorInfo> inputs, List<TensorInfo> outputs) {
        this.index = index;
        this.hasSizesFromData = hasSizesFromData;
        this.name = name;
        this.inputs = inputs;
        this.outputs = outputs;
    }

    public String getName() {
        return name;
    }

    public List<TensorInfo> getInputs() {
        return inputs;
    }

    public List<TensorInfo> getOutputs() {
        return outputs;
    }
}
