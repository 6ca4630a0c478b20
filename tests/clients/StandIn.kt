// Stands in for LiteRT's Android library, which does not run on a JVM. It declares the calls that
// the client makes, and answers them with tensors that Python recorded from the real LiteRT.
package org.tensorflow.lite

import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.security.MessageDigest
import java.util.zip.ZipFile

enum class DataType { FLOAT32, INT32, UINT8 }

class Tensor(private val type: DataType, private val data: ByteArray) {
    fun dataType() = type

    fun asReadOnlyBuffer(): ByteBuffer = ByteBuffer.wrap(data).asReadOnlyBuffer()
}

/** The recording that the next `Interpreter` will play. */
var recordingPath = ""

class Interpreter(model: ByteBuffer) : AutoCloseable {
    private val recording = ZipFile(recordingPath)
    private val layout = entry("layout").decodeToString().lines().map { it.split(" ") }
    private var tensors = emptyMap<String, Tensor>()
    private var isClosed = false

    init {
        require(model.isDirect && model.order() == ByteOrder.nativeOrder())
    }

    fun getSignatureInputs(signatureKey: String) = layout[0].toTypedArray()

    fun getSignatureOutputs(signatureKey: String) = layout.drop(1).map { it[0] }.toTypedArray()

    fun getOutputTensorFromSignature(outputName: String, signatureKey: String) = tensors.getValue(outputName)

    fun runSignature(inputs: Map<String, Any>, outputs: Map<String, Any>, signatureKey: String) {
        require(!isClosed && signatureKey == "serving_default" && inputs.keys == layout[0].toSet())
        val hash = MessageDigest.getInstance("SHA-256")
        layout[0].forEach { hash.update(inputs.getValue(it) as ByteArray) }
        val data = entry(hash.digest().joinToString("") { "%02x".format(it) }).inputStream()
        tensors = layout.drop(1).associate { (name, type, size) ->
            name to Tensor(DataType.valueOf(type.uppercase()), data.readNBytes(size.toInt()))
        }
    }

    override fun close() {
        check(!isClosed)
        isClosed = true
    }

    private fun entry(name: String): ByteArray {
        val entry = checkNotNull(recording.getEntry(name)) { "Python gave LiteRT no such input." }
        return recording.getInputStream(entry).readBytes()
    }
}
